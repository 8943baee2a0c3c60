"""`python -m privlens`, which is how `torchrun -m privlens privatize …` starts it."""

from .cli import main

if __name__ == "__main__":
    main()
