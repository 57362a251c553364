{{- if not (or (and .Values.org .Values.cluster) .Values.joinToken .Values.keys.existingSecret .Release.IsUpgrade) }}
{{- fail "set org and cluster, or a joinToken from `lidc invite --cluster`" }}
{{- end }}
{{- $jobs := merge (dict "claim" (include "lidc.lake" .) "mounted_at" "/lake") .Values.jobs }}
{{- $settings := dict "format" 2 "backend" "kubernetes" "timezone" .Values.timezone "kubernetes" $jobs "resources" .Values.offer "attributes" .Values.attributes "folders" (dict "lake" "/lake/lake" "work" "/lake/work") }}
{{- $_ := set $settings "http" (dict "listen" "127.0.0.1:6465" "monitor" "0.0.0.0:6466") }}
{{- if ne .Values.service.type "None" }}
{{- $_ := set $settings "listen" "0.0.0.0:6464" }}
{{- with .Values.addresses }}{{ $_ := set $settings "addresses" . }}{{ end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "lidc.labels" . | nindent 4 }}
data:
  values.json: {{ dict "org" .Values.org "cluster" .Values.cluster "secret" (include "lidc.secret" .) "service" .Release.Name "pinToNode" (eq .Values.lake.accessMode "ReadWriteOnce") "shippedApps" .Values.shippedApps "settings" $settings | toJson | toJson }}
  {{- range $kind := list "apps" "policies" }}
  {{- range $name, $text := get $.Values $kind }}
  {{ printf "%s.%s" $kind (sha256sum $name | trunc 16) }}: {{ toJson $text }}
  {{- end }}
  {{- end }}
