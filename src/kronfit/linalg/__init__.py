"""The Kronecker operator, the gateway to BLAS and LAPACK, unfoldings, and Krylov methods."""

import numpy as np

# By default glibc hands large freed arrays back to the system, and taking fresh pages for the next
# can cost as much as the arithmetic. Once one block of up to 32 MB has been freed, it keeps twice
# that much for reuse: see M_MMAP_THRESHOLD in mallopt(3). This block is never written to.
np.empty(31 << 20, np.uint8)
