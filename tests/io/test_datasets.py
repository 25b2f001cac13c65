from kronfit.datasets import us_income


def test_us_income_is_a_complete_grid_with_a_matching_graph():
    data, neighbours = us_income()
    assert list(data) == ["state", "lon", "lat", "year", "income"]
    assert len(data) == 48 * 81
    assert not data.isna().any(axis=None)
    assert set(neighbours.to_numpy().ravel()) == set(data["state"])
    assert data.query("state == 'Alabama' and year == 1929")["income"].item() == 323
    assert neighbours[(neighbours == "Maine").any(axis=1)].to_numpy().tolist() == [
        ["Maine", "New Hampshire"]
    ]
