# A StatefulSet never runs two of its one pod at once, which the database needs.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "lidc.labels" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}
  # Or an upgrade that mends a wrong value would wait for the broken pod to become ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "lidc.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lidc.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: agent
        prometheus.io/scrape: "true"
        prometheus.io/port: "6466"
        lidc-agent/values: {{ toJson .Values | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      enableServiceLinks: false
      imagePullSecrets: [{{ range .Values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: set-up
          command: [python3, -m, lidc_agent.admin.pod]
          {{- include "lidc.container" . | nindent 10 }}
            - {name: token, mountPath: /token, readOnly: true}
      containers:
        - name: agent
          command: [lidc, agent, --log-format, {{ quote .Values.logFormat }}]
          ports: [{name: lidc, containerPort: 6464}, {name: monitor, containerPort: 6466}]
          {{- include "lidc.container" . | nindent 10 }}
          startupProbe: {httpGet: {path: /readyz, port: monitor}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /readyz, port: monitor}, periodSeconds: 10, timeoutSeconds: 10}
          livenessProbe: {httpGet: {path: /healthz, port: monitor}, periodSeconds: 30, timeoutSeconds: 20}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: {{ include "lidc.state" . }}}}
        - {name: lake, persistentVolumeClaim: {claimName: {{ include "lidc.lake" . }}}}
        - {name: keys, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
        - {name: token, secret: {secretName: {{ .Release.Name }}-token, optional: true}}
        - name: chart
          configMap:
            name: {{ .Release.Name }}
            items:
              - {key: values.json, path: values.json}
              {{- range $kind := list "apps" "policies" }}
              {{- range $name, $_ := get $.Values $kind }}
              - {key: {{ printf "%s.%s" $kind (sha256sum $name | trunc 16) }}, path: {{ printf "%s/%s.toml" $kind $name | quote }}}
              {{- end }}
              {{- end }}
