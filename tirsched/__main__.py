import sys

from tirsched._cli import main

sys.exit(main())
