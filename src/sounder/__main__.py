from sounder._cli import main

raise SystemExit(main())
