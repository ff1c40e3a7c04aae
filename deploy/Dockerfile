# Dynamo on SGLang 1.0.1, with the plugin. Build it from the root of this checkout:
#   docker build -f deploy/Dockerfile -t dynamo-sglang-dsv4-pools:1.6.1-sglang1.0.1 .
FROM lmsysorg/sglang:v1.0.1
ARG DYNAMO=1.6.1
# Not ai-dynamo[sglang], which would replace SGLang with the release that Dynamo pins.
RUN python3 -m pip install --no-cache-dir "ai-dynamo==$DYNAMO"
COPY pyproject.toml README.md /src/
COPY sgl_dsv4_pools /src/sgl_dsv4_pools
RUN python3 -m pip install --no-cache-dir /src
