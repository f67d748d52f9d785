collect_ignore_glob = ["*"]  # test_surface.py runs them
