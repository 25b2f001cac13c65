"""The Kronecker operator, the gateway to BLAS and LAPACK, and Krylov methods."""
