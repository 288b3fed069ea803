"""Writers of the files that `-o` names."""
