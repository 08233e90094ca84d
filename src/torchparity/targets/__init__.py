"""What is checked: one file for each kind of target, behind the protocol in `base`."""
