{{- include "towpath.check" .Values }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $everywhere := .Values.ipv6 | ternary "[::]" "0.0.0.0" }}
{{- /* Kubernetes gives an added capability only to root, and RDMA needs IPC_LOCK to lock the tier. */}}
{{- $user := .Values.rdma.enabled | ternary 0 7411 }}
{{- $folder := printf "%s.%s" (include "towpath.name" .) .Release.Namespace -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "towpath.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "towpath.selector" . | nindent 6 }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {{- merge (include "towpath.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- range $key := list "nodeSelector" "affinity" "tolerations" "priorityClassName" "serviceAccountName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "towpath.graceSeconds" .Values }}
      securityContext: {runAsUser: {{ $user }}, runAsGroup: 7411, fsGroup: 7411}
      initContainers:
        # The kubelet makes these folders for root, and fsGroup does not apply to a host's.
        - name: own-folders
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            - |
              chown {{ $user }}:7411 /run/towpath
              {{- if .Values.disk.paths }}
              chown -R {{ $user }}:7411 /disks/*
              {{- end }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE]}
          volumeMounts:
            - {name: socket, mountPath: /run/towpath}
            {{- range $at, $_ := .Values.disk.paths }}
            - {name: disk-{{ $at }}, mountPath: /disks/{{ $at }}, subPath: {{ $folder }}}
            {{- end }}
      containers:
        - name: towpath
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [towpath]
          args:
            - serve
            - --listen={{ $everywhere }}:7411
            - --http={{ $everywhere }}:7412
            - --data-port=7413
            - --advertise={{ .Values.ipv6 | ternary "[$(POD_IP)]" "$(POD_IP)" }}:7411
            - --socket=/run/towpath/node.sock
            {{- include "towpath.flags" . | trim | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: TOWPATH_CREDENTIALS, value: /credentials}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.s3.keysSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: control, containerPort: 7411}
            - {name: http, containerPort: 7412}
            - {name: members, containerPort: 7413}
            - {name: kv, containerPort: 7414}
            - {name: kv-rdma, containerPort: 7415}
            - {name: experts, containerPort: 7416}
            - {name: experts-rdma, containerPort: 7417}
          # A large tier takes minutes to allocate.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests:
              cpu: {{ quote .Values.cpu }}
              memory: {{ include "towpath.memoryLimit" .Values }}
            limits:
              memory: {{ include "towpath.memoryLimit" .Values }}
              {{- if .Values.rdma.enabled }}
              {{- toYaml .Values.rdma.resources | nindent 14 }}
              {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if .Values.rdma.enabled }}
              add: [IPC_LOCK]
              {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: socket, mountPath: /run/towpath}
            - {name: credentials, mountPath: /credentials, readOnly: true}
            {{- range $at, $_ := .Values.disk.paths }}
            - {name: disk-{{ $at }}, mountPath: /disks/{{ $at }}, subPath: {{ $folder }}}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: socket
          hostPath: {path: {{ quote .Values.socketFolder }}, type: DirectoryOrCreate}
        - name: credentials
          secret:
            secretName: {{ quote .Values.credentialsSecret }}
            defaultMode: 0440
            # With a file missing, the pod waits and says which.
            items:
              - {key: ca.pem, path: ca.pem}
              - {key: cert.pem, path: cert.pem}
              - {key: key.pem, path: key.pem}
        {{- range $at, $path := .Values.disk.paths }}
        - name: disk-{{ $at }}
          hostPath: {path: {{ quote $path }}, type: Directory}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
