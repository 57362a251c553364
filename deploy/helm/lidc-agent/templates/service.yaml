{{- if ne .Values.service.type "None" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "lidc.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "lidc.labels" . | nindent 4 }}
  # There is one pod, so peers gain nothing by waiting for its probe.
  publishNotReadyAddresses: true
  ports:
    - name: lidc
      port: {{ .Values.service.port }}
      targetPort: 6464
      {{- with .Values.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- end }}
