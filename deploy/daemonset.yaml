# This file has never been applied to a cluster. Set the image and etcd's address, and then:
#
#   towpath credentials create credentials
#   kubectl create secret generic towpath --from-file=credentials
#   kubectl apply -f deploy/daemonset.yaml
#
# An engine's pod mounts the host's /run/towpath and the secret, is in the group 7411, sets
# TOWPATH_CREDENTIALS, and gives "/run/towpath/node.sock" as its node.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: towpath
spec:
  selector:
    matchLabels: {app: towpath}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels: {app: towpath}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7412"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      securityContext: {runAsUser: 7411, runAsGroup: 7411, fsGroup: 7411}
      initContainers:
        - name: own-the-socket-folder
          image: towpath
          command: [chown, "7411:7411", /run/towpath]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: socket, mountPath: /run/towpath}
      containers:
        - name: towpath
          image: towpath
          args:
            - serve
            - --listen=0.0.0.0:7411
            - --advertise=$(POD_IP)
            - --http=0.0.0.0:7412
            - --join=etcd://etcd:2379
            - --memory=16GiB
            - --socket=/run/towpath/node.sock
            - --socket-mode=660
            - --log-format=json
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: control, containerPort: 7411}
            - {name: http, containerPort: 7412}
          livenessProbe:
            httpGet: {path: /livez, port: http}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: "2", memory: 17Gi}
            limits: {memory: 17Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: socket, mountPath: /run/towpath}
            - {name: credentials, mountPath: /credentials, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/towpath, type: DirectoryOrCreate}
        - name: credentials
          secret: {secretName: towpath, defaultMode: 0440}
