collect_ignore = ["softclip"]  # test_stored.py runs it
