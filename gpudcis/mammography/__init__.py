"""The mammography benchmark of Moura et al. (CIARP 2013): describe masses, rank descriptors, score new masses."""
