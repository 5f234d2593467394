# Sixteen H100s on two nodes. The pod is patched in ./pod, since a component copies it before patches here would run.
namespace: deepseek-v4-pro
resources: [pod]
components: [../../nodes]
