from differential.driver import main

raise SystemExit(main())
