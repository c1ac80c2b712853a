polytrace_layer(store SEPARATELY USES graph log)
