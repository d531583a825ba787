"""Towpath beside its peers. `bench/peers` installs them and runs this."""
