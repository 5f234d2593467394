# Writes a model's namespace into its autoscaler's queries and its route's host name.
apiVersion: builtin
kind: ReplacementTransformer
metadata:
  name: own-namespace
replacements:
  - source: {kind: Namespace, fieldPath: metadata.name}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.query]
        options: {delimiter: '"', index: 1}
      - select: {kind: HTTPRoute}
        fieldPaths: [spec.hostnames.0]
        options: {delimiter: ., index: 0}
