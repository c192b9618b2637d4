"""Attention: the public function, its checks, and the paths that are not kernels."""
