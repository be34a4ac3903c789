"""`.tflite` files, made by litert-torch and run by LiteRT."""
