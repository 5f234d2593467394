# llm-d's endpoint picker. The gateway asks it which replica gets each request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: picker
spec:
  replicas: 1  # it remembers which replica saw which prefix
  selector:
    matchLabels: {app.kubernetes.io/name: picker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: picker}
    spec:
      serviceAccountName: picker
      terminationGracePeriodSeconds: 160  # replies stream through it
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: picker
          image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.11.0
          args:
            - --pool-name=pronk
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/config/picker-config.yaml
            - --refresh-metrics-interval=250ms  # not 50: each scrape takes time from the loop that streams tokens
            - --tracing=false
            - --metrics-endpoint-auth=false  # which would need a ClusterRole
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: grpc, containerPort: 9002}
          resources:
            requests: {cpu: "4", memory: 8Gi}
          readinessProbe:
            grpc: {port: 9003, service: readiness}
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            failureThreshold: 12
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          configMap: {name: picker}
---
apiVersion: v1
kind: Service
metadata:
  name: picker
spec:
  selector: {app.kubernetes.io/name: picker}
  ports:
    - {name: grpc, port: 9002, appProtocol: http2}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  # It watches these wherever the cluster defines them.
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: picker}
subjects:
  - {kind: ServiceAccount, name: picker}
