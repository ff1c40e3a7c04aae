# Dynamo on SGLang 1.0.1, with the plugin. Build it from the root of this checkout:
#   docker build -f deploy/Dockerfile -t dynamo-sglang-dsv4-pools:1.6.1-sglang1.0.1 .
FROM lmsysorg/sglang:v1.0.1
ARG DYNAMO=1.6.1
# Without its dependencies, which would replace SGLang's and add a simulator that only Dynamo's
# planner uses. SGLang has the others that the frontend and the workers import.
RUN python3 -m pip install --no-cache-dir --no-deps "ai-dynamo==$DYNAMO" "ai-dynamo-runtime==$DYNAMO"
RUN python3 -m pip install --no-cache-dir "kubernetes>=32.0.1,<33" "redis>=6.2,<9"
COPY pyproject.toml README.md /src/
COPY sgl_dsv4_pools /src/sgl_dsv4_pools
RUN python3 -m pip install --no-cache-dir /src
