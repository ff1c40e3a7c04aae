# A pair behind SGLang's router. Build the image as docs/operations.md shows, and add your
# cluster's RDMA resources and model volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dsv4-prefill
spec:
  replicas: 1
  selector:
    matchLabels: {app: dsv4, role: prefill}
  template:
    metadata:
      labels: {app: dsv4, role: prefill}
      annotations: {sglang.ai/bootstrap-port: "8998"}
    spec:
      containers:
        - name: sglang
          image: sglang-dsv4-pools:1.0.1
          command: [python, -m, sglang.launch_server]
          args:
            - --model-path=deepseek-ai/DeepSeek-V4-Flash
            - --tp-size=4
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
            - --disaggregation-mode=prefill
            - --disaggregation-transfer-backend=nixl
            - --disaggregation-enable-kv-checksum
            - --enable-dsv4-pools
            - --dsv4-pools-checksum-share=0.01
            - --enable-hierarchical-cache
            - --hicache-size=100
          ports: [{containerPort: 30000}, {containerPort: 8998}]
          startupProbe:
            httpGet: {path: /health, port: 30000}
            timeoutSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /dsv4_pools/ready, port: 30000}
            timeoutSeconds: 10
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dsv4-decode
spec:
  replicas: 1
  selector:
    matchLabels: {app: dsv4, role: decode}
  template:
    metadata:
      labels: {app: dsv4, role: decode}
    spec:
      containers:
        - name: sglang
          image: sglang-dsv4-pools:1.0.1
          command: [python, -m, sglang.launch_server]
          args:
            - --model-path=deepseek-ai/DeepSeek-V4-Flash
            - --tp-size=4
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
            - --disaggregation-mode=decode
            - --disaggregation-transfer-backend=nixl
            - --disaggregation-enable-kv-checksum
            - --enable-dsv4-pools
            - --disaggregation-decode-enable-radix-cache
          ports: [{containerPort: 30000}]
          startupProbe:
            httpGet: {path: /health, port: 30000}
            timeoutSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /dsv4_pools/ready, port: 30000}
            timeoutSeconds: 10
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dsv4-router
spec:
  selector:
    matchLabels: {app: dsv4-router}
  template:
    metadata:
      labels: {app: dsv4-router}
    spec:
      serviceAccountName: dsv4-router
      containers:
        - name: router
          image: sglang-dsv4-pools:1.0.1
          command: [python, -m, sglang_router.launch_router]
          args: [--pd-disaggregation, --host=0.0.0.0, --port=8000, --service-discovery,
                 --service-discovery-namespace=$(NAMESPACE), --service-discovery-port=30000,
                 --prefill-selector, app=dsv4, role=prefill, --decode-selector, app=dsv4, role=decode]
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
---
apiVersion: v1
kind: Service
metadata:
  name: dsv4
spec:
  selector: {app: dsv4-router}
  ports: [{port: 8000}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dsv4-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dsv4-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dsv4-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dsv4-router}
subjects: [{kind: ServiceAccount, name: dsv4-router}]
