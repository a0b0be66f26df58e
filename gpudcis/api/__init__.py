"""The public Python API, above the pipeline, the report files and the batch workers."""
