"""The Kronecker operator, the gateway to BLAS and LAPACK, unfoldings, and Krylov methods."""
