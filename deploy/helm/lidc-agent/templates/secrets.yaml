{{- if not .Values.keys.existingSecret }}
# The agent fills it at its first start.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "lidc.secret" . }}
  labels: {{- include "lidc.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
{{- with .Values.joinToken }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Release.Name }}-token
  labels: {{- include "lidc.labels" $ | nindent 4 }}
data:
  token: {{ b64enc . }}
{{- end }}
