"""The unstructured MLE, with a proof that it exists and is unique, or that it does not."""
