"""Models with Kronecker-structured covariance: space-time GLMMs and the matrix normal MLE.

`__init__.pyi` lists the public names. Each loads on first use, so light commands start at once.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
