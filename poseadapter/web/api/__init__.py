"""The HTTP API of `poseadapter serve`, which the studio extends.

- `routes`: the endpoints that use the model
- `file_routes`: the endpoints for uploads and exports
- `reference_page`: the HTML page that documents the endpoints
- `schemas`: request and response bodies
- `jobs`: the job queue, with progress and cancellation
- `service`: model loading and inference
- `validation`: the pipeline's input errors, raised before a job is queued
- `uploads`: decoding and size limits of uploaded files
- `upload_store`: content-addressed storage of photos, guides and meshes
"""
