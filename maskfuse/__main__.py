import sys

from maskfuse.cli import main

sys.exit(main())
