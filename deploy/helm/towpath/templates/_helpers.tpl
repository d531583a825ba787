{{/* It always contains "towpath", by which the alert rules find the scrape job. */}}
{{- define "towpath.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if and (contains "towpath" $name) (regexMatch "^[a-z]" $name) -}}
{{ $name }}
{{- else -}}
towpath-{{ $name }}
{{- end -}}
{{- end -}}

{{- define "towpath.selector" -}}
app.kubernetes.io/name: towpath
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the root and further labels. */}}
{{- define "towpath.metadata" -}}
{{- $root := first . -}}
{{- $labels := include "towpath.selector" $root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ include "towpath.name" $root }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- merge $labels (last . | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{/* A size that the schema has checked, in MiB. An empty one is 0. */}}
{{- define "towpath.mebibytes" -}}
{{- $scales := dict "Mi" 1 "Gi" 1024 "Ti" 1048576 -}}
{{- $size := . | default "0Mi" -}}
{{ mul (regexFind "^[0-9]+" $size | atoi) (regexFind "[MGT]i" $size | get $scales) }}
{{- end -}}

{{/* An index takes up to 512 bytes a block, which is 1/512 of a tier with blocks of 256 KiB. */}}
{{- define "towpath.memoryLimit" -}}
{{- $memory := include "towpath.mebibytes" .memory -}}
{{- $disk := include "towpath.mebibytes" .disk.size -}}
{{- $s3 := include "towpath.mebibytes" (and .s3.url .s3.size) -}}
{{- $experts := include "towpath.mebibytes" .settings.experts_memory -}}
{{ add $memory $experts (include "towpath.mebibytes" .extraMemory) (div (add $memory $disk $s3) 512) }}Mi
{{- end -}}

{{/* After the drain, a node writes its memory to its slower tiers. This allows for 64 MiB/s. */}}
{{- define "towpath.graceSeconds" -}}
{{- $unwritten := and (or .disk.paths .s3.url .settings.tier) .memory -}}
{{ add .drainSeconds 30 (div (include "towpath.mebibytes" $unwritten) 64) }}
{{- end -}}

{{/* What the schema cannot say in plain words. */}}
{{- define "towpath.check" -}}
{{- if ne (empty .disk.paths) (empty .disk.size) -}}
{{- fail "disk.paths and disk.size need each other; set both or neither" -}}
{{- end -}}
{{- if and .hostNetwork .networkPolicy.enabled -}}
{{- fail "a network policy does not cover pods with hostNetwork; turn it off, and use the hosts' firewall" -}}
{{- end -}}
{{- if and .rdma.enabled (empty .rdma.resources) -}}
{{- fail "rdma.enabled needs rdma.resources, or the pod gets no device; name what your device plugin offers" -}}
{{- end -}}
{{- if and .rdma.enabled (eq (toString .settings.tls) "true") -}}
{{- fail "settings.tls turns RDMA off; set either that or rdma.enabled" -}}
{{- end -}}
{{- $values := dict "memory" "memory" "drain_timeout" "drainSeconds" "socket" "socketFolder"
      "credentials" "credentialsSecret" "disk" "disk.paths" "disk_size" "disk.size" "s3" "s3.url" "s3_size" "s3.size"
      "s3_endpoint" "s3.endpoint" "s3_region" "s3.region" "quota" "quotas" "tenant_quota" "quotas.memory.default" -}}
{{- range $key, $_ := .settings -}}
{{- if hasKey $values $key -}}
{{- fail (printf "settings.%s is set by the chart; use the value %s" $key (get $values $key)) -}}
{{- else if has $key (list "listen" "advertise" "http" "data_port") -}}
{{- fail (printf "settings.%s cannot be changed, since the probes, the service and the policy rely on it" $key) -}}
{{- end -}}
{{- end -}}
{{- range $tier, $_ := .quotas -}}
{{- if or (and (eq $tier "disk") (empty $.disk.paths)) (and (eq $tier "s3") (empty $.s3.url)) -}}
{{- fail (printf "quotas.%s is for a tier that is off; set up %s, or remove the quota" $tier $tier) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The flags that come from values, as a YAML list. */}}
{{- define "towpath.flags" -}}
{{- $flags := dict "join" (printf "%s.%s.svc:7411" (include "towpath.name" .) .Release.Namespace) -}}
{{- with .Values -}}
{{- $disks := list -}}
{{- range $at, $_ := .disk.paths }}{{ $disks = append $disks (printf "/disks/%d" $at) }}{{ end -}}
{{- $quotas := list -}}
{{- range $tier, $quota := .quotas -}}
{{- with $quota.default }}{{ $quotas = append $quotas (printf "%s.default=%s" $tier .) }}{{ end -}}
{{- range $tenant, $size := $quota.tenants -}}
{{- $quotas = append $quotas (printf "%s.tenants.%s=%s" $tier $tenant $size) -}}
{{- end -}}
{{- end -}}
{{- $flags = merge $flags (dict "memory" .memory "drain_timeout" (printf "%ds" (int .drainSeconds))
      "disk" $disks "disk_size" .disk.size "quota" $quotas) -}}
{{- if .s3.url -}}
{{- $flags = merge $flags (dict "s3" .s3.url "s3_size" .s3.size "s3_endpoint" .s3.endpoint "s3_region" .s3.region) -}}
{{- end -}}
{{- range $key, $value := .settings }}{{ $_ := set $flags $key $value }}{{ end -}}
{{- end -}}
{{- range $key, $value := $flags -}}
{{- range $item := kindIs "slice" $value | ternary $value (list $value) -}}
{{- $text := kindIs "string" $item | ternary $item (toJson $item) -}}
{{- if and $text (not (kindIs "invalid" $item)) }}
{{- /* Kubernetes would expand $(NAME). */}}
- {{ printf "--%s=%s" (replace "_" "-" $key) $text | replace "$" "$$" | toJson }}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
