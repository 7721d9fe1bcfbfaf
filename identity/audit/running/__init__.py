"""The report of a job under `identity run`, kept current however the job's processes end.

Each process saves snapshots of itself in the job's folder (`recorder`). A process outside the job
(`monitor`) makes the report of them, so the job hashes no library, and a kill loses little.
"""
