"""One module per public repository: which of its files and records make up each task.

A task is a data directory, `<split>/<device>/<capture>`. Each `iter_*_files` function downloads
what it needs and yields the relative path and the content of each file of that directory.
"""
