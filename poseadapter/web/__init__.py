"""The local web server and its applications.

- `server`: the base FastAPI app, and the uvicorn thread that runs it
- `middleware`: validation of request headers
- `http_errors`: validation of request bodies, and error responses
- `static/`: shared stylesheets and scripts
- `api/`: the HTTP API of `poseadapter serve`
- `studio/`, `review/`, `rating/`: one page each
"""
