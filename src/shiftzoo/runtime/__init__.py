"""Runtime support: errors, files, the cache, devices, parallel execution and progress reporting."""
