/* Runs an exported ResNet-50 with no Python. After classify_photo.py:
 *
 *     tilery export resnet50.onnx
 *     cc -I. examples/run_model.c ./resnet50.so -o run_model
 *     ./run_model resnet50.safetensors photo.raw
 */
#include <stdio.h>

#include "resnet50.h"

enum { PIXELS = 3 * 224 * 224, CLASSES = 1000 };

static float pixels[PIXELS], logits[CLASSES];

static int fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    return 1;
}

int main(int count, char **arguments) {
    if (count != 3) return fail("usage", "run_model WEIGHTS.safetensors PHOTO.raw");
    if (resnet50_load(arguments[1])) return fail(arguments[1], "cannot be read, or holds other weights");
    FILE *photo = fopen(arguments[2], "rb");
    if (!photo || fread(pixels, sizeof pixels, 1, photo) != 1) return fail(arguments[2], "is not 3x224x224 floats");
    fclose(photo);

    resnet50(pixels, logits);

    int best = 0;
    for (int label = 1; label < CLASSES; label++)
        if (logits[label] > logits[best]) best = label;
    printf("class %d, with a logit of %.3f\n", best, logits[best]);
    return 0;
}
