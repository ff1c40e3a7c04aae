# A pair under Dynamo's operator. deploy/Dockerfile builds the image.
# Dynamo parses the command line before any plugin loads, so our settings are variables.
apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata:
  name: dsv4
spec:
  envs:
    - {name: SGLANG_ENABLE_DSV4_POOLS, value: "1"}
  services:
    Frontend:
      componentType: frontend
      replicas: 1
      extraPodSpec:
        mainContainer:
          image: dynamo-sglang-dsv4-pools:1.6.1-sglang1.0.1
    prefill:
      componentType: worker
      subComponentType: prefill
      replicas: 1
      resources:
        limits: {gpu: "4"}
      extraPodSpec:
        mainContainer:
          image: dynamo-sglang-dsv4-pools:1.6.1-sglang1.0.1
          readinessProbe:
            httpGet: {path: /engine/dsv4_pools/ready, port: 9090}
            timeoutSeconds: 10
          command: [python3, -m, dynamo.sglang]
          args:
            - --model-path=deepseek-ai/DeepSeek-V4-Flash
            - --tp-size=4
            - --host=0.0.0.0
            - --enable-metrics
            - --disaggregation-mode=prefill
            - --disaggregation-transfer-backend=nixl
            - --enable-hierarchical-cache
            - --hicache-size=100
    decode:
      componentType: worker
      subComponentType: decode
      replicas: 1
      resources:
        limits: {gpu: "4"}
      extraPodSpec:
        mainContainer:
          image: dynamo-sglang-dsv4-pools:1.6.1-sglang1.0.1
          readinessProbe:
            httpGet: {path: /engine/dsv4_pools/ready, port: 9090}
            timeoutSeconds: 10
          command: [python3, -m, dynamo.sglang]
          args:
            - --model-path=deepseek-ai/DeepSeek-V4-Flash
            - --tp-size=4
            - --host=0.0.0.0
            - --enable-metrics
            - --disaggregation-mode=decode
            - --disaggregation-transfer-backend=nixl
