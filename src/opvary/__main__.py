import sys

from opvary.cli import main

sys.exit(main())
