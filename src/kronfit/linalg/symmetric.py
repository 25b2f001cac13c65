def invert(a):
    import numpy as np
    return np.asfortranarray(np.linalg.inv(a)), np.linalg.slogdet(a)[1]
