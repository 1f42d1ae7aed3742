"""Small operators for stand-ins. Each fills the caller's tensor, on a GPU in one launch.

They take other packages' conventions as they are, since converting them would cost more than the work.
"""
