"""Parts from which hand-threaded kernels are composed."""
