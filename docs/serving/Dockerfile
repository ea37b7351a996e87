# From the root of a checkout, after `make model`:
#   docker build --file docs/serving/Dockerfile --tag minilm .
#   docker run --gpus all --publish 127.0.0.1:8000:8000 minilm
# This image holds Triton 2.51, the version that the tests run. docs/operations.md says how far this file is proved.
ARG TRITON=nvcr.io/nvidia/tritonserver:24.10-py3

# Installing compiles the backend. Debian 11's glibc is older than the server's, so the library loads there.
FROM python:3.11-bullseye AS repository
ARG NAME=minilm
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in LICENSE ./
COPY buildsys buildsys
COPY runtime runtime
COPY templates templates
RUN pip install .
COPY build/${NAME}.bundle /bundles/
RUN buildsys deploy /bundles/${NAME}.bundle --triton /models

FROM ${TRITON}
COPY --from=repository /models /models
USER 1000
EXPOSE 8000 8001 8002
CMD ["tritonserver", "--model-repository=/models"]
