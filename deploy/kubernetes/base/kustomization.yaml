# All that a model needs but its name and size. Each model has a namespace to itself, so these names never clash.
resources:
  - server.yaml
  - autoscaling.yaml
  - routing.yaml
  - picker.yaml

configMapGenerator:
  - name: picker
    files: [picker-config.yaml]

# No registry has this image. Build it, push it, and name your copy here.
images:
  - name: pronk
    newName: registry.example.com/pronk
    newTag: gpu
