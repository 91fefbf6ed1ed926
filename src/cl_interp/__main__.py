"""`python -m cl_interp`, which is what `torchrun -m` needs."""

from cl_interp.cli import main

main()
