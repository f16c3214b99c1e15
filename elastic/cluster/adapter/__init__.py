"""Every private Ray name that elastic uses. tests/cluster/test_adapter.py fails when one moves."""
