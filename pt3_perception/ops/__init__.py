"""Sparse operations: reference implementations in torch, and backends that accelerate them."""
