# From the root of a checkout, after `make model RECIPE=recipes/embedder.yaml`:
#   docker build --file docs/serving/runtime.Dockerfile --tag embedder .
#   docker run --gpus all --publish 127.0.0.1:8000:8000 --env BUILDSYS_API_KEY embedder
# docs/operations.md says how far this file is proved.
FROM python:3.12-bookworm AS wheel
WORKDIR /source
COPY runtime runtime
RUN pip wheel --no-deps --wheel-dir /wheels ./runtime

FROM python:3.12-slim-bookworm
ARG NAME=embedder
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[serve]"
COPY --chown=1000 build/${NAME}.bundle /bundles/
USER 1000
ENV NAME=${NAME}
EXPOSE 8000
CMD ["sh", "-c", "exec buildsys serve /bundles/$NAME.bundle --host 0.0.0.0 --port 8000"]
