apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: pronk-nodes  # its controller makes a Service of this name, so it cannot be `pronk`
spec:
  startupPolicy: LeaderCreated  # node 0 is not ready until the others have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: 1, maxUnavailable: 0}
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart  # no node can rejoin
---
# Nothing between nodes is authenticated, so others may reach the API alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pronk-nodes
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: pronk}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: pronk}
    - ports:
        - port: 8000
