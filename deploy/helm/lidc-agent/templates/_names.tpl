{{- define "lidc.labels" -}}
app.kubernetes.io/name: lidc-agent
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "lidc.secret" }}{{ .Values.keys.existingSecret | default (printf "%s-keys" .Release.Name) }}{{ end }}
{{- define "lidc.state" }}{{ .Values.state.existingClaim | default (printf "%s-state" .Release.Name) }}{{ end }}
{{- define "lidc.lake" }}{{ .Values.lake.existingClaim | default (printf "%s-lake" .Release.Name) }}{{ end }}

{{- define "lidc.container" -}}
image: {{ required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
env:
  - {name: LIDC_DIR, value: /state/lidc}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: state, mountPath: /state}
  - {name: lake, mountPath: /lake}
  - {name: keys, mountPath: /keys}
  - {name: tmp, mountPath: /tmp}
  - {name: chart, mountPath: /chart, readOnly: true}
{{- end }}
