{{- range $name := list "state" "lake" }}
{{- $volume := get $.Values $name }}
{{- if not $volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "lidc.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $volume.accessMode | default "ReadWriteOnce" }}]
  {{- if kindIs "string" $volume.storageClass }}
  storageClassName: {{ quote $volume.storageClass }}
  {{- end }}
  resources: {requests: {storage: {{ $volume.size }}}}
{{- end }}
{{- end }}
