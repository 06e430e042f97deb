"""Many runs: sweeping over them, and comparing them."""
