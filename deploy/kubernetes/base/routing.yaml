apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: pronk
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: pronk, app.kubernetes.io/component: server}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: picker
    port: {number: 9002}
    failureMode: FailOpen  # without the picker, the gateway chooses a replica itself
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: pronk
spec:
  parentRefs:
    - {name: inference-gateway, namespace: gateway}
  hostnames: [pronk.example.com]  # ../own-namespace puts the namespace in place of the first label
  rules:
    # Not /metrics, which needs no key.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: pronk}
      timeouts:
        request: 0s  # none: a gateway's default would cut long replies short
