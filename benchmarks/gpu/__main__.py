import sys

from benchmarks.gpu.check import main, show_fallbacks

if __name__ == "__main__":  # a DataLoader's workers may import this module
    show_fallbacks()
    sys.exit(main())
